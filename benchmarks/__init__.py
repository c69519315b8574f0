"""Side-by-side measurements of ckptwrap and its peers."""
