"""Result types that are inferred from real results, for tools that declare none."""
