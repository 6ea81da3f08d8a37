"""What demo.py needs to run the shop and judge it. A real shop has none of this."""
