"""Options, requests, scheduling and page accounting: integers only."""
