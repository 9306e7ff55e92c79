"""The watch over a whole job, from before the rendezvous until the process exits."""
