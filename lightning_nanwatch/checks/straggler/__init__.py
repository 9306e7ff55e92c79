"""Names a rank that holds up the others for many steps, and says whether its loader or its computing does."""
