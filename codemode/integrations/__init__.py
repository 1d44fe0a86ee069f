"""Turn an agent framework's own tools into `exec`. Each module needs its extra."""
