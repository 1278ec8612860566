"""`askvit.audit`: every threat model, within a time limit."""
