"""An engine for rehearsals. It takes the time that a roofline model gives, and writes filler."""
