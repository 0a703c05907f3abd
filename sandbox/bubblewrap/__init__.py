"""The embedded sandbox for Linux: namespaces through `bwrap`, on an overlay of the snapshot."""
