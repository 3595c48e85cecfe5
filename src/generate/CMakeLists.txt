ferrule_layer(generate USES cache placement text ranks)
