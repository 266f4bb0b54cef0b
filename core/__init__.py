"""The engine, the kits around it, and the tools that use them. built_in.py names their parts."""
