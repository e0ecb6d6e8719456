"""What a call is, and what each of its ops does."""
