"""Settings: the schema, layering, ds_config reconciliation and batch arithmetic. Never imports torch."""
