ferrule_layer(engine USES placement generate train)
