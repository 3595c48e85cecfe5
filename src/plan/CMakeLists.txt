ferrule_layer(plan USES settings hub placement generate train)
