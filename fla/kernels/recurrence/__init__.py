"""The shared linear recurrence: its schedule, its chunked passes and its decode step."""
