"""Where each rank stands and which collectives it has made, for a run that hangs or loses a rank."""
