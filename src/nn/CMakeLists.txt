ferrule_layer(nn USES ops checkpoint)
