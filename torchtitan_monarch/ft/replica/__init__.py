"""One rank of a replica: it carries out what the protocol decides."""
