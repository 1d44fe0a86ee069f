"""What a programmer defines: tools, providers, and the record of a call."""
