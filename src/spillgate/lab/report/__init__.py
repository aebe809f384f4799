"""Charts, tables and the HTML page that every report of the lab is made of."""
