"""The value types that ops, programs and the plain path pass to each other. They compute nothing."""
