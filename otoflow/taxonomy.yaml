# The 18 labels of Perry, Renna, Rossant and Wallaert (2025), and chronic otitis media.
# Synonyms include the folder names of the public Chilean and Turkish sets, as they spell them.
labels:
  - {id: normal, name: Normal, synonyms: [healthy, normal eardrum, normal tympanic membrane]}
  - {id: partial_obstruction, name: Partial obstruction}
  - {id: tympanosclerosis, name: Tympanosclerosis, synonyms: [myringosclerosis, tympanoskleros]}
  - id: earwax_plug
    name: Earwax plug
    synonyms: [earwax, wax, cerumen, cerumen impaction, impacted cerumen]
  - {id: pseudotympanum, name: Pseudotympanum, synonyms: [pseudomembrane, PseduoMembran]}
  - {id: osteomas, name: Osteomas, synonyms: [osteoma]}
  - {id: atelectatic_otitis, name: Atelectatic otitis, synonyms: [atelectasis]}
  - id: tympanic_perforation
    name: Tympanic perforation
    synonyms: [perforation, perforated eardrum, tympanic membrane perforation]
    serious: true
  - id: serous_otitis_media
    name: Serous otitis media
    synonyms: [otitis media with effusion, OME, effusion, glue ear]
  - {id: external_otitis, name: External otitis, synonyms: [otitis externa, OtitExterna]}
  - {id: otorrhea, name: Otorrhea, synonyms: [otorrhoea, ear discharge]}
  - {id: mastoid_cavity, name: Mastoid cavity}
  - id: ventilation_tube
    name: Ventilation tube
    synonyms: [tympanostomy tube, grommet, ear ventilation tube, Earventulation]
  - {id: stenosis, name: Stenosis}
  - {id: acute_otitis_media, name: Acute otitis media, synonyms: [acute middle otitis, AOM], serious: true}
  - {id: unlabelable, name: Unlabelable, synonyms: [unlabellable]}
  - {id: cholesteatoma, name: Cholesteatoma, serious: true}
  - {id: foreign_body, name: Foreign body, synonyms: [foreign, foreign object], serious: true}
  - id: chronic_otitis_media
    name: Chronic otitis media
    synonyms: [chronic suppurative otitis media, COM, CSOM, chronic, Chornic]
    serious: true
