"""Tables, arrays and images, in and out. Knows no model."""
