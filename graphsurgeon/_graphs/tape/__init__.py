"""What a recording is made of, how its values are named, and its fx and networkx views."""
