ferrule_layer(workers USES jobs)
