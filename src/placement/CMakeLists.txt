ferrule_layer(placement USES models weights)
