"""How a sharer finds room: what each process may have, and who gives how much back."""
