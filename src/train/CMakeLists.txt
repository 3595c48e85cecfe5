ferrule_layer(train USES models data generate)
