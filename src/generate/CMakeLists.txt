ferrule_layer(generate USES models)
