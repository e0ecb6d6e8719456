"""Following a call: the user's Python runs, and only its tensor work is put off."""
