"""Tables, statistics, charts and the HTML report, computed only from run directories."""
