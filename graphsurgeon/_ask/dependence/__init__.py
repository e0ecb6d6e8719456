"""Questions about which elements can affect which."""
