ferrule_layer(convert USES placement text hub)
