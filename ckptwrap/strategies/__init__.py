"""Front ends that choose what to checkpoint. The engine does the rest."""
