"""Tables, plots and pages made from results. No figure is computed here."""
