"""The members of a process: their modules, train and eval modes, and [K, ...] storage."""
