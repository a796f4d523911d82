"""Rankings, statistics, tables and plots. They read records, and never trace or train."""
