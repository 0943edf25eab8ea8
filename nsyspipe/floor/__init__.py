"""A model's config as shapes and bytes, and the floor that follows from them."""
