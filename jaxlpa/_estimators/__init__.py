"""The estimators, as pure JAX functions of normalized arrays with static shapes."""
