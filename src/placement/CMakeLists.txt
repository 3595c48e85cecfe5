ferrule_layer(placement USES models checkpoint)
