"""The bundled policies, and the names that stand for policies and pairs."""
