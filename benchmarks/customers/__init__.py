"""A project with a job for each customer, beside one that notes how late each tick starts."""
