TEXT = "Net does not use this module."
