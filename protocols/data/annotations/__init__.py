"""Labels that are shapes, as annotation tools write them. Each format becomes `shapes.Picture`s."""
