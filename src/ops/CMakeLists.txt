ferrule_layer(ops USES backend)
