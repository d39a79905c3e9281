"""The inside of `accelerate`. Unlike the rest of Halograph, these modules import PyG."""
