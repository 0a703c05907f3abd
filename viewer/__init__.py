"""Plots and reports, from stored records alone."""
