"""The importances, one a file. Importing a file here is what registers it."""

import layerkeep.protection.importances.empirical_fisher
import layerkeep.protection.importances.fisher
import layerkeep.protection.importances.kronecker
import layerkeep.protection.importances.l2
import layerkeep.protection.importances.mas
import layerkeep.protection.importances.probes
import layerkeep.protection.importances.rwalk
import layerkeep.protection.importances.si
