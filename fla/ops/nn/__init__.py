"""The ops behind `fla.modules`."""
