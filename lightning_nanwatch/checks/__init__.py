"""Pure judgements: numbers in, incidents out. No Lightning, collectives or files."""
