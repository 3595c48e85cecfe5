ferrule_layer(models USES ops)
