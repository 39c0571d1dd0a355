"""Using a trained network: detection, validation, prediction and export."""
