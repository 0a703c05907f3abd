"""Training a judge after LongRM (arXiv 2510.06915), and letting one choose the runs that a policy learns from."""
