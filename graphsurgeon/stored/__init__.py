"""The names by which pickles refer to the library, by format. Programs have no use for them."""
