"""All that the model reads. Text is made last, and never parsed."""
